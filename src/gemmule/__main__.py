from gemmule.cli import main

main()
