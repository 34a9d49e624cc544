from runtimehook.cli.main import main

main()
