from next_token._cli import app

if __name__ == "__main__":
    app(prog_name="next-token")
