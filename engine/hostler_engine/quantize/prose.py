# SPDX-License-Identifier: Apache-2.0
"""Over 1,000 tokens of plain English, for comparing models' distributions."""

PROSE = (
    """\
A railway yard at night is a quieter place than most people suppose. The last passenger train has gone, the
signals along the main line show red, and the engines stand in a row outside the shed, ticking as they cool.
It is then that the real work begins. Each engine must be emptied of ash, filled with coal and water, oiled in
some sixty places, and looked over from the front buffer to the back of the tender. None of this is seen by
the people who will ride behind it in the morning, and none of it is noticed unless it has been left undone.

The first task is to drop the fire. A long steel shovel is pushed to the far end of the grate and drawn back
loaded with clinker, which is thrown into a pit between the rails. The work is hot and slow, because the door
is small and the shovel is taller than the cab. If the fire is dropped too quickly, cold air rushes through
the tubes, the metal shrinks unevenly, and the boiler begins to leak. So a little is left burning under the
door, and the dampers are closed, and the pressure falls by a few pounds in every quarter of an hour.

Water comes next. It would seem the simplest thing in the world to fill a tank, but water differs from one
valley to another. In chalk country it leaves a hard white scale on every surface that it touches, and a layer
no thicker than an eggshell will waste a tenth of the coal. Near the sea it carries salt, which makes the
boiler foam, so that water passes into the cylinders along with the steam. Since water cannot be compressed,
something else has to give way, and it is usually the cover of the cylinder. For this reason the larger
companies kept chemists, who travelled the line with boxes of small bottles and wrote reports that few read.

Then there is the inspection, which is done mostly by ear. A sound wheel rings when it is struck with a light
hammer, and a cracked one gives a dull note, like a plate that has been mended. A bearing that ran warm during
the day can be found with the back of the hand, long after the engine has stopped. Springs are counted leaf by
leaf. Every fault is written on a card, with the number of the engine and the hour, and the card is put in a
rack by the door of the office. No engine may leave the yard while its card is in the rack. The rule is simple
enough, and it has been broken often enough for everyone to know why it exists.

The difficulty is that there are never enough engines. The timetable is drawn up in an office a hundred miles
away, on the assumption that nine out of ten will be fit to run on any given day. In a hard winter the true
figure may be seven. Somebody must then decide which train is to be cancelled, or which small fault can be
borne for one more journey, and that decision is made at four in the morning by whoever happens to be there.
Experience helps, but experience is only a memory of what went wrong before, and machines are inventive. The
better yards kept a book, in which each failure was set down together with its cause, so that the same lesson
did not have to be paid for twice.

It is worth asking why such a system worked as well as it did. The tools were crude, the light was poor, and
the hours were very long. Part of the answer is that the engines were built with a wide margin of strength,
and would go on pulling when they were badly worn. Another part is that they gave warning. A steam engine
seldom fails in silence: it knocks, it leaks, it smells of hot oil, and it loses time on the hills for weeks
before it finally stops. Anyone who paid attention could tell what was coming. The modern locomotive is far
more reliable, but when it does fail it tends to do so all at once, and to say nothing about the reason except
for a number on a screen.

Toward dawn the fires are lit again. Oily rags and old sleepers go in first, then coal, a little at a time,
around the edges of the grate. It takes three hours to raise steam from a warm boiler and twice as long from a
cold one, and there is no safe way to hurry it. Smoke rolls out of the cab and hangs under the roof of the
shed until there is enough pressure to work the blower. One by one the needles lift from their pins. The
brakes are tried, the sand is tried, the lamps are trimmed and set in their places, and each engine is moved
gently onto the turntable, so that it faces the way that it has to go.

When the crews arrive, with their cans of tea, they find everything ready, and they walk once around the
engine all the same. Nobody takes offence at this. A second look costs five minutes, and a failure on the open
line costs the whole morning, for that train and for every train behind it. The signal at the end of the yard
drops, the cylinder cocks are opened, and the first engine of the day moves off in a cloud of white steam. By
the time that it reaches the station, the people who prepared it are walking home to bed.
""".replace("\n\n", "\0")
    .replace("\n", " ")
    .replace("\0", "\n\n")
)
