// Tells a request that borrows thousands of times from thousands of requests. Only a pool in which callers wait counts.

/** A request that has borrowed this often is in a loop, if its loans are quick. */
export const MANY_BORROWS = 200

/** The borrows of one request. */
export class Tally {
  borrows = 0
  /** The loans that have ended, and their time. */
  ended = 0
  heldMillis = 0

  /** `isCertain` when a server's span shows that it is one request. Otherwise it might be a worker's loop. */
  constructor(readonly isCertain = false) {}
}

/**
 * Effect code has a span or a fiber to stand for the request. Without either, borrows that are made in one turn of the event
 * loop count as one request's, as those of `Promise.all` are. So does one that follows at once on another's result.
 */
export class Loops {
  private readonly known = new WeakMap<object, Tally>()
  private ofTurn: Tally | undefined = undefined
  /** Those whose results have been given to Promise code in this turn. */
  private answered: Array<Tally> = []
  private isClearing = false

  ofSpan(span: object, isCertain: boolean): Tally {
    return this.known.get(span) ?? this.known.set(span, new Tally(isCertain)).get(span)!
  }

  /** A fiber's first borrow may be one of many that its parent has forked. */
  ofFiber(fiber: object): Tally {
    return this.known.get(fiber) ?? (this.known.set(fiber, new Tally()), this.turn())
  }

  ofPromise(waits: boolean): Tally | undefined {
    return this.answered.pop() ?? (waits ? this.turn() : undefined)
  }

  /** Promise code is getting the result of a borrow. */
  noteAnswer(tally: Tally): void {
    this.answered.push(tally)
    this.clearSoon()
  }

  private turn(): Tally {
    this.clearSoon()
    return (this.ofTurn ??= new Tally())
  }

  /** A tick that a microtask asks for comes after all other microtasks, and before any other socket or timer. */
  private clearSoon(): void {
    if (!this.isClearing) void Promise.resolve().then(this.clearOnTick)
    this.isClearing = true
  }

  private readonly clearOnTick = (): void => process.nextTick(this.clear)

  private readonly clear = (): void => {
    this.isClearing = false
    this.ofTurn = undefined
    if (this.answered.length > 0) this.answered = []
  }
}
