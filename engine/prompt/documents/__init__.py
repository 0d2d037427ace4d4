"""Read the text of a PDF, an Office file or a web page.

`isolation` runs each reader in a process of its own, so that a file which hangs or crashes it costs only itself.
"""
