import { clearInterval, setInterval } from "node:timers"
import { isWorker } from "../options/workers.js"

/** The calls that a Promise pool has under way. They hold the process open, which the pool's own timers do not. */
export class Calls {
  /** A Worker has no process to hold open, and may set no timer outside a request. */
  private readonly keepAlive = isWorker ? undefined : setInterval(() => {}, 2 ** 30).unref()
  private open = 0
  private waiting = 0
  private whenServed: (() => void) | undefined = undefined

  begun(): void {
    this.waiting++
    if (this.open++ === 0) this.keepAlive?.ref()
  }

  /** A call has stopped waiting: it has its connection, its rows or its error. */
  served(): void {
    if (--this.waiting === 0) this.whenServed?.()
  }

  ended(): void {
    if (--this.open === 0) this.keepAlive?.unref()
  }

  /** For work that `close` does not wait for. */
  keepAliveFor<A>(work: Promise<A>): Promise<A> {
    this.begun()
    this.served()
    return work.finally(() => this.ended())
  }

  /** Runs `close` once no call is waiting any more. */
  async close(close: () => Promise<void>): Promise<void> {
    this.begun()
    this.served()
    if (this.waiting > 0) await new Promise<void>((resolve) => (this.whenServed = resolve))
    await close()
    clearInterval(this.keepAlive)
  }
}
