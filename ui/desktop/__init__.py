"""The desktop front end, in Qt. `app` starts it, `window` lays it out, and `controller` connects it to the engine."""
