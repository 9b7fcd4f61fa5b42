// The chosen incident is kept in the URL's fragment, which leaves the query, and any token in it, alone.

/** Names one pool. Two may share a name, so `nth` counts those of that name from 1. */
export interface PoolAddress {
  readonly instance: string
  readonly pool: string
  readonly nth: number
}

export interface IncidentAddress extends PoolAddress {
  readonly incident: number
}

export const keyOf = ({ instance, pool, nth }: PoolAddress): string => JSON.stringify([instance, pool, nth])

const fragmentOf = ({ instance, pool, nth, incident }: IncidentAddress): string =>
  `#${new URLSearchParams({ instance, pool, ...(nth > 1 && { nth: String(nth) }), incident: String(incident) })}`

/** Without the query, which may hold a secret. */
export const linkToShare = (address: IncidentAddress): string =>
  location.origin + location.pathname + fragmentOf(address)

export const chosenIncident = (): IncidentAddress | undefined => {
  const fields = new URLSearchParams(location.hash.slice(1))
  const [instance, pool, incident] = [fields.get("instance"), fields.get("pool"), Number(fields.get("incident"))]
  if (instance === null || pool === null || !(incident > 0)) return undefined
  return { instance, pool, nth: Number(fields.get("nth") ?? 1), incident }
}

/** Adds a step for the Back button. */
export const chooseIncident = (address: IncidentAddress | undefined): void =>
  history.pushState(
    null,
    "",
    location.origin + location.pathname + location.search + (address ? fragmentOf(address) : "")
  )
