"""Channels between processes, the processes that we start, and pools of them.

Every child imports this package as it starts, so it loads nothing by itself.
"""
