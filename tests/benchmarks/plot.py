"""The figures as pictures."""

from matplotlib.figure import Figure

_TITLES = {"hear": "99% hold the record", "account": "Every acknowledgement is durable", "memory": "Server memory"}


def draw_comparison(sides, measures, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (name, unit) in zip(figure.subplots(1, len(measures)), measures.items(), strict=True):
        for (side, results), style in zip(sides.items(), ("o-", "s--", "^:"), strict=True):
            axes.loglog(list(results), [getattr(each, name) for each in results.values()], style, label=side)
        axes.set(title=_TITLES[name], xlabel="workers", ylabel=unit)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def draw_bars(path, panels):
    """Each panel is a title, a target or None, and by series the value for each label."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, target, series) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        height = 0.8 / len(series)
        for index, (name, values) in enumerate(series.items()):
            axes.barh(
                [place + index * height for place in range(len(values))], list(values.values()), height, label=name
            )
        axes.set_yticks([place + 0.4 - height / 2 for place in range(len(values))], list(values))
        axes.set(title=title, ylim=axes.get_ylim()[::-1])
        if target:
            axes.axvline(target, color="black", linestyle="--")
    if len(series) > 1:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=100)
