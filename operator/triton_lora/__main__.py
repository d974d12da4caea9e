from triton_lora.cli.main import main

main()
