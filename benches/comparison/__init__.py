"""Times nearwire, its peers and the floors of the machine, and judges the targets."""
