"""The command line. Typer derives commands, options and help from the functions' signatures."""
