"""The sharded model: what users construct, reshard and step."""
