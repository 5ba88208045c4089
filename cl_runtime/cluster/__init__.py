"""Everything that uses Ray: the connection, nodes, worker groups and readers."""
