"""The errors that `engine.service.Service` raises, under the module name with which they were released."""

from engine.base.errors import UsageError, UserError, describe

__all__ = ["UsageError", "UserError", "describe"]
