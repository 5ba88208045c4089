"""Storage for ingestion: the inbox, the row log, and join and live-feature state."""
