"""The front ends: the window in `ui.desktop`, the commands in `ui.cli`, and the HTTP server in `ui.server`.

They only show the app's state and pass on what the user asks for. The work itself is done in `engine`.
"""
