from ramet.cli.main import run

run()
