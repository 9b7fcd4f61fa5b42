import { Effect } from "effect"
import type { Settings } from "../options/settings.js"
import type { Action, Slot } from "../core/model.js"
import { PoolState } from "../core/PoolState.js"
import { Meters } from "../diagnostics/Meters.js"
import { RecentLoad } from "../diagnostics/RecentLoad.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { Background } from "./Background.js"
import type { FiberLoan } from "./FiberLoan.js"

/** What the parts of a running pool share. Whoever changes `state` calls `flush` before anything else can run. */
export class Engine<C, A> {
  readonly state: PoolState<FiberLoan<C, A>>
  readonly connections = new Map<Slot<FiberLoan<C, A>>, C>()
  readonly meters: Meters
  readonly load = new RecentLoad()
  /** Opened when something falls due before `alarmAt`, the time that the alarm fiber sleeps until. */
  readonly alarm = Effect.unsafeMakeLatch()
  alarmAt = Infinity
  lastTurnedAway = -Infinity
  private readonly sleepers: Array<() => void> = []

  constructor(
    readonly settings: Settings,
    readonly kind: ConnectionKind<C, A>,
    readonly background: Background,
    private readonly perform: (action: Action<FiberLoan<C, A>>) => void
  ) {
    const minSize = settings.minSize ?? settings.maxSize
    this.state = new PoolState({ ...settings, minSize, canPing: kind.ping !== undefined }, kind.isAnswered)
    this.meters = new Meters(settings.name)
  }

  flush(): void {
    const { state, sleepers } = this
    for (const action of state.actions) this.perform(action)
    // Unlike setting its length, this leaves the array its storage for the next hand-off.
    while (state.actions.length > 0) state.actions.pop()
    if (sleepers.length > 0 && state.lent + state.connecting > 0) for (const wake of sleepers.splice(0)) wake()
    if (state.due < this.alarmAt) {
      this.alarmAt = state.due
      this.alarm.unsafeOpen()
    }
    this.meters.publishLevels(state)
  }

  /** Ends with the next loan or connect. The timers wait here, so that a pool at rest does nothing. */
  get stirring(): Effect.Effect<void> {
    return Effect.async((resume) => {
      if (this.state.lent + this.state.connecting > 0) resume(Effect.void)
      else this.sleepers.push(() => resume(Effect.void))
    })
  }

  transition(change: (state: PoolState<FiberLoan<C, A>>, now: number) => void): Effect.Effect<void> {
    return Effect.sync(() => {
      change(this.state, this.background.now())
      this.flush()
    })
  }
}
