import { Effect, Fiber as Fibers, type Scope } from "effect"
import type { Fiber } from "#effect"
import type { Background } from "../../pool/Background.js"

const PAUSE_STEP = 250
const LONGEST_PAUSE = 1_000
const LOG_EVERY = 10_000

interface Means {
  readonly pingIdle: Effect.Effect<void>
  /** Opens a connection that is in no pool, which shows where the server's name leads by now. */
  readonly connect: Effect.Effect<unknown, unknown, Scope.Scope>
}

/** What a pool does when a server refuses a write as read-only. The first refusal has every connection checked. */
export class RefusedWrites {
  count = 0
  private probing: Promise<unknown> | undefined = undefined
  private prober: Fiber | undefined = undefined
  private probes = 0
  private nextProbeAt = 0
  private loggedAt = -Infinity
  private wasReplaced = false

  constructor(
    private readonly background: Background,
    private readonly settings: { readonly name: string; readonly pingTimeout: number },
    private readonly means: Means
  ) {}

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fibers.interruptAll(this.prober ? [this.prober] : []))
  }

  /** It acts before the caller hears of the refusal, so that the next statement finds no unchecked connection. */
  note(): void {
    this.count++
    Effect.runSync(this.means.pingIdle)
  }

  /** Replacing connections to find out would churn a pool that is pointed at a standby on purpose. */
  probe(): Promise<unknown> | undefined {
    const { background } = this
    if (this.probing || background.now() < this.nextProbeAt) return this.probing
    return (this.probing = new Promise((resolve) => {
      const ended = (): void => {
        this.probing = this.prober = undefined
        this.nextProbeAt = background.now() + Math.min(PAUSE_STEP * this.probes++, LONGEST_PAUSE)
      }
      const prober = (this.prober = background.fork(Effect.exit(Effect.scoped(this.means.connect))))
      prober.addObserver(ended)
      // The pings that wait for it must still have time to pass.
      background
        .fork(Effect.exit(Effect.timeout(Fibers.await(prober), this.settings.pingTimeout / 2)))
        .addObserver(resolve)
    }))
  }

  report(isReplaced: boolean): void {
    const now = this.background.now()
    if (isReplaced) this.probes = 0
    if (isReplaced === this.wasReplaced && now - this.loggedAt < LOG_EVERY) return
    ;[this.loggedAt, this.wasReplaced] = [now, isReplaced]
    const action = isReplaced
      ? "Its connections are being replaced."
      : "No writable one has been found, so its connections stay."
    this.background.fork(
      Effect.logWarning(`Pool "${this.settings.name}" had a write refused by a read-only server. ${action}`)
    )
  }
}
