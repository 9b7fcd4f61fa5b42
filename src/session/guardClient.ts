import { setImmediate } from "node:timers"
import { property } from "../diagnostics/words.js"
import { released } from "./QueryError.js"
import type { Session } from "./Session.js"
import type { Wire } from "./Wire.js"

type Listener = (...args: Array<unknown>) => void

const addsListener = new Set(["on", "once", "addListener", "prependListener", "prependOnceListener"])
const removesListener = new Set(["off", "removeListener", "removeAllListeners"])

export interface Guard<Client> {
  readonly client: Client
  revoke(): void
}

/**
 * A stand-in for the driver's client that works for one loan. Properties and listeners that a borrower adds go with
 * the loan; those added during set-up stay with the connection.
 */
export const guardClient = <W extends Wire>(session: Session<W>): Guard<W["client"]> => {
  const { wire, settingUp: isSetUp } = session
  const real = wire.client
  const listeners: Array<readonly [string, Listener]> = []
  let revoked = false
  let restoreSettings: (() => void) | undefined

  const lendSettings = (settings: Record<string, unknown>): object => {
    const saved = { ...settings }
    if (revoked) return saved
    restoreSettings ??= () => {
      for (const name of Object.keys(settings)) if (!Object.hasOwn(saved, name)) delete settings[name]
      Object.assign(settings, saved)
    }
    return settings
  }

  // Reports the refusal in the way that the caller expects to hear of errors, on a later turn in case it retries.
  const refuse = (method: string, args: Array<unknown>): unknown => {
    const callback = args.at(-1)
    if (typeof callback === "function") return void setImmediate(callback as Listener, released())
    const promised = session.context.dialect.promiseMethods.includes(method) && !property(args[0], "submit")
    if (promised) return new Promise((_, reject) => setImmediate(reject, released()))
    throw released()
  }

  const removeListeners = (event?: unknown, listener?: unknown): void => {
    for (const [name, added] of listeners) {
      if ((event ?? name) === name && (listener ?? added) === added) real.off(name, added)
    }
  }

  const invoke = (method: string, args: Array<unknown>): unknown => {
    if (removesListener.has(method)) {
      removeListeners(...args)
      return client
    }
    if (addsListener.has(method)) {
      if (revoked) return client
      listeners.push(args as [string, Listener])
    }
    const result = revoked ? refuse(method, args) : wire.call(method, args, client)
    return result === real ? client : result
  }

  // The target is empty, so that logging the stand-in shows no password.
  const client: W["client"] = new Proxy(Object.create(Object.getPrototypeOf(real) as object) as W["client"], {
    get: (own, key) => {
      if (Object.hasOwn(own, key) || key === "constructor") return Reflect.get(own, key)
      const value: unknown = Reflect.get(real, key)
      if (key === session.context.dialect.settingsField) return lendSettings(value as Record<string, unknown>)
      return typeof value === "function" ? (...args: Array<unknown>) => invoke(key as string, args) : value
    },
    set: (own, key, value) => Reflect.set(isSetUp && typeof value !== "function" ? real : own, key, value)
  })

  return {
    client,
    revoke: () => {
      revoked = true
      if (isSetUp) return
      restoreSettings?.()
      restoreSettings = undefined
      removeListeners()
      // A later borrower may add the same function, and this one must not be able to remove it.
      listeners.length = 0
    }
  }
}
