"""The page from which a person runs the fleet. It is a client of the SDK, with no rule of its own."""
