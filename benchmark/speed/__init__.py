"""Times milbench beside plain code and its peers. Run it as `make speed`."""
