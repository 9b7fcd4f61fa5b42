/** One call on a Promise pool. Each of these may be called more than once. */
export interface Call {
  /** It has its connection, its rows or its refusal. */
  readonly served: () => void
  readonly ended: () => void
}

/** The calls that a Promise pool has under way. They hold the process open, which the pool's own timers do not. */
export class Calls {
  private readonly keepAlive = setInterval(() => {}, 2 ** 30).unref()
  private open = 0
  private waiting = 0
  private whenServed: (() => void) | undefined = undefined

  begin(): Call {
    let [isWaiting, isOpen] = [true, true]
    this.waiting++
    if (this.open++ === 0) this.keepAlive.ref()
    const served = (): void => {
      if (isWaiting && --this.waiting === 0) this.whenServed?.()
      isWaiting = false
    }
    const ended = (): void => {
      served()
      if (isOpen && --this.open === 0) this.keepAlive.unref()
      isOpen = false
    }
    return { served, ended }
  }

  /** Runs `close` once no call is waiting any more. */
  async end(close: () => Promise<void>): Promise<void> {
    this.begin().served()
    if (this.waiting > 0) await new Promise<void>((resolve) => (this.whenServed = resolve))
    await close()
    clearInterval(this.keepAlive)
  }
}
