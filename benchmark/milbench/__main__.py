from milbench.cli import app

app(prog_name="milbench")
