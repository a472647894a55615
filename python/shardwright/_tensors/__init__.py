"""The tensor types that go into and come out of a collection, and a sharded table's state."""
