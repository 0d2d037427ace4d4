"""The tools that a model may call, which MCP servers supply. Only a server that the user has added is ever started."""
