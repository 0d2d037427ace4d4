"""Entries of Windows' event log, in the XML that its API gives."""


def entry(source, number, time, *data):
    values = "".join(f"<Data>{value}</Data>" for value in data)
    return (
        f"<Event xmlns='http://schemas.microsoft.com/win/2004/08/events/event'><System><Provider Name='{source}'/>"
        f"<EventID Qualifiers='0'>{number}</EventID><TimeCreated SystemTime='{time}.1234567Z'/></System>"
        f"<EventData>{values}</EventData></Event>"
    )


def crash(time, module, version):
    data = "Grüße.exe", "1.0.0.0", "66e90000", module, version, "6733c0de", "c0000005", "000000000004a1b2"
    return entry("Application Error", 1000, time, *data)


APPLICATION = [
    crash("2026-01-03T10:00:00", "onnxruntime-genai.dll", "0.5.1.0"),
    crash("2026-01-02T10:00:00", "game.dll", "1.0.0.0"),
    entry(".NET Runtime", 1026, "2026-01-01T10:00:00", "Application: App.exe&#10;OnnxRuntimeException: 887A0005"),
]
SYSTEM = [entry("Display", 4101, "2026-01-02T12:00:00", "amdkmdag", "")]
