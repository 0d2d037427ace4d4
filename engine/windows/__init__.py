"""Call Windows APIs through ctypes, on x64. Import these modules only on Windows.

They need only the standard library, so that the worker can use them too. `directml` and what it imports also run
inside other people's programs, on Python 3.9 and later.
"""
