from hmstunet.cli import main

main()
