"""What `acmi-bus run` asks of the bus: something to start a command for, and a record of how it ended."""
