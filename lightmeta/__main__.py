from lightmeta.cli import main

main()
