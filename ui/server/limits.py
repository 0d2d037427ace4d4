"""The server's default address and its limits, which docs/server.md states. Even `--help` imports this module."""

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 11435
BODY_LIMIT_BYTES = 32 * 2**20
BODY_TIMEOUT_S = 60.0
QUEUE_LIMIT = 64  # requests that run or wait
MOST_MESSAGES = 10_000
MOST_IMAGES = 32
MOST_TEXTS = 2048  # to embed in one request
PING_INTERVAL_S = 2.0  # of a stream that has nothing else to send
