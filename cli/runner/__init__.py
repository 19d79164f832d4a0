"""`acmi-bus run`: makes any command a member of the fleet."""
