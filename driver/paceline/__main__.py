from paceline.command import main

main()
