"""Windows APIs through ctypes, for x64. Import these modules only on Windows. They need only the standard library."""
