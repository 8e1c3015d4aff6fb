from monitoring import cache, lifecycle, service, tenants, workers
from monitoring.grafana import FOLDER, render

BOARDS = (service.BOARD, workers.BOARD, cache.BOARD, lifecycle.BOARD, tenants.BOARD)

if __name__ == "__main__":
    for board in BOARDS:
        (FOLDER / f"{board.name}.json").write_text(render(board))
