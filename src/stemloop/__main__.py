from stemloop.cli.main import main

main()
