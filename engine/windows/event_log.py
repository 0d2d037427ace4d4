"""Read entries from Windows' event log. The logs Application and System need no administrator."""

import sys

assert sys.platform == "win32"

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_void_p

from engine.windows.com import system_dll
from engine.windows.processes import check

_CHANNEL_PATH, _NEWEST_FIRST, _AS_XML = 0x1, 0x200, 1
_NO_MORE_ITEMS, _TIMEOUT_MS = 259, 10_000


def entries(channel: str, query: str) -> Iterator[str]:
    """Yield the XML of each entry that an XPath query selects, the newest first. Raise OSError if the log is closed."""
    api = system_dll("wevtapi.dll")
    api.EvtQuery.restype = c_void_p
    results = c_void_p(check(api.EvtQuery(None, channel, query, _CHANNEL_PATH | _NEWEST_FIRST)))
    try:
        entry, count, size = c_void_p(), c_uint32(), c_uint32()
        while api.EvtNext(results, 1, byref(entry), _TIMEOUT_MS, 0, byref(count)):
            api.EvtRender(None, entry, _AS_XML, 0, None, byref(size), byref(count))  # which gives the size in bytes
            text = ctypes.create_unicode_buffer(size.value // 2 + 1)
            is_read = api.EvtRender(None, entry, _AS_XML, ctypes.sizeof(text), text, byref(size), byref(count))
            api.EvtClose(entry)
            if is_read:
                yield text.value
        if (error := ctypes.get_last_error()) != _NO_MORE_ITEMS:
            raise ctypes.WinError(error)
    finally:
        api.EvtClose(results)
