"""Ray on two nodes of one core each, on one machine."""
