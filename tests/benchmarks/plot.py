"""The comparison as a picture."""

from matplotlib.figure import Figure

_TITLES = {"hear": "99% hold the record", "account": "Every acknowledgement is durable", "memory": "Server memory"}


def draw(sides, measures, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (name, unit) in zip(figure.subplots(1, len(measures)), measures.items(), strict=True):
        for (side, results), style in zip(sides.items(), ("o-", "s--"), strict=True):
            axes.loglog(list(results), [getattr(each, name) for each in results.values()], style, label=side)
        axes.set(title=_TITLES[name], xlabel="workers", ylabel=unit)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
