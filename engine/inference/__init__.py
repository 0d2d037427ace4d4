"""The worker's lifetime as the app sees it: start, requests, watchdog, logs and exit status."""
