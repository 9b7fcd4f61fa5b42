// What a borrower's spans say about it.
import { Option, type Tracer } from "effect"
import { type Fiber, routeAround } from "#effect"

const parentOf = (span: Tracer.Span): Tracer.AnySpan | undefined => Option.getOrUndefined(span.parent)

/** Every statement and transaction of an SQL client has one, so it tells nothing. */
const isOfSqlClient = ({ name }: Tracer.Span): boolean => name === "sql.execute" || name === "sql.transaction"

/** The name of the innermost span of the user's own. */
export const spanName = (innermost: Tracer.AnySpan | undefined): string | undefined => {
  for (let span = innermost; span?._tag === "Span"; span = parentOf(span)) if (!isOfSqlClient(span)) return span.name
  return undefined
}

/** The span of the request that a server is handling, or else the user's outermost one. */
export const requestSpan = (innermost: Tracer.AnySpan | undefined): Tracer.Span | undefined => {
  let outermost: Tracer.Span | undefined
  for (let span = innermost; span?._tag === "Span"; span = parentOf(span)) {
    if (span.kind === "server") return span
    if (!isOfSqlClient(span)) outermost = span
  }
  return outermost
}

/** The pattern of the HTTP route, which unlike the path holds no value. */
export const routeOf = (innermost: Tracer.AnySpan | undefined, owner: Fiber | undefined): string | undefined => {
  for (let span = innermost; span?._tag === "Span"; span = parentOf(span)) {
    const [method, route] = ["http.request.method", "http.route"].map((name) => span.attributes.get(name))
    if (typeof route === "string") return typeof method === "string" ? `${method} ${route}` : route
  }
  // Effect 4 puts it on the span only for an exporter. The span comes first, since it outlives the request's fiber.
  return owner && routeAround(owner)
}
