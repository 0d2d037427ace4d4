"""Format sizes and durations for people to read."""


def format_bytes(count: float) -> str:
    """Return a size in KB, MB or GB. The units are powers of 1024, as they are in Windows."""
    if count >= 1000 * 2**20:
        return f"{count / 2**30:.1f} GB"
    if count >= 1000 * 2**10:
        return f"{count / 2**20:.0f} MB"
    return f"{count / 2**10:.0f} KB"


def format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"
