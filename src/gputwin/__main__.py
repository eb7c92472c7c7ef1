from gputwin._cli.main import main

main()
