"""What a peer keeps on disk: its home, the log and payloads. Nothing here touches the network."""
