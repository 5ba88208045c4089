"""The ASGI application: routes, handlers, authorization and wire formats."""
