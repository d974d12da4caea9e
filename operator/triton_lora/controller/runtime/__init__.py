"""The machinery of any operator: watches, the queue, a cache, and leader election."""
