"""Prefill and decode on different servers.

The front passes each request to a generation server, with a signed list of the context servers to ask. That
server checks the request as usual, fetches its prompt's KV, and decodes. So every protocol's fields, errors
and streams are those of one server, and whatever does not arrive is computed where it is needed.
"""
