from agent_rl.cli import main

main()
