from param_store._cli import main

main()
