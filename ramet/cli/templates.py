"""`ramet templates`."""

import typer

app = typer.Typer(help="Load images into the catalogue of templates.", no_args_is_help=True)
