- insert:
    - id: mcp-memnook
      name: '@deepseek-ai/dsh-mcp-client'
      config:
        serverName: "memnook"
        transport: "stdio"
        command: "/path/to/python3"
        args: ["/path/to/server.py"]
        env: {"MEMNOOK_ROOT": "/path/to/notes"}
