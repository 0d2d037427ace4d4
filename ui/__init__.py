"""The two front ends: the window in `ui.desktop`, and the command line in `ui.cli`.

They only show the app's state and pass on what the user asks for. The work itself is done in `engine`.
"""
