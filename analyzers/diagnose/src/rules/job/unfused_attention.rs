//! `unfused_attention`: Attention is computed in separate steps, which store a score for every pair of tokens. Use the
//! fused operator.
//!
//! ```diff
//! -out = (q @ k.mT / q.size(-1) ** 0.5).softmax(-1) @ v
//! +out = F.scaled_dot_product_attention(q, k, v)
//! ```
//!
//! marey looks for a batched product, a softmax and another product. In Hugging Face's models, pass
//! `attn_implementation="sdpa"`. The work must still be done, so the gain is a range.

use marey_format::internal::Nanos;
use marey_gpus::Precision;
use marey_graph::{Error, ratio};
use marey_text::time;

use crate::look::{Found, Sample, Step, Steps, Work};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule {
    kind: "unfused_attention",
    takes_from: &["full_precision", "misaligned_sizes", "unfused_elementwise"],
    detect,
};

/// Scaling, masking, dropout, casts and views lie between a product and the softmax.
const MOST_BETWEEN: usize = 12;
/// The share of its rated arithmetic that fused attention reaches.
const FUSED_EFFICIENCY: f64 = 0.3;

const USE_SDPA: Advice = Advice {
    text: "Use fused attention, unless you need the weights themselves. In Hugging Face's models, pass \
           attn_implementation=\"sdpa\" where they offer it.",
    example: "F.scaled_dot_product_attention(query, key, value, attn_mask=mask)",
};
const LEAVE_THE_FALLBACK: Advice = Advice {
    text: "scaled_dot_product_attention fell back to plain products. Give it half precision, and is_causal=True in place of \
           a mask. This makes it say why no fused backend will do:",
    example: "with torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION): ...",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.surveyor()?.tried_steps().any(|step| !attentions(step).is_empty()) {
        return Ok(None);
    }
    let product_factor = product_factor(context)?;
    let look = |step: &Step, found: &mut Found| {
        for attention in attentions(step) {
            found.count += 1;
            for work in attention {
                let is_product = is_batched_product(work);
                found.tally(if is_product { "products" } else { "scores" }, work.length());
                found.amount += f64::from(work.operator.contains("scaled_dot_product"));
                found.shorten(work, if is_product { product_factor } else { 0.0 });
            }
        }
    };
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };

    let on_scores = survey.tally("scores");
    let on_products = marey_graph::share(survey.tally("products"), 1.0 - product_factor);
    let assumption = Assumption {
        text: "fused attention never stores the scores, and its products take at most as long as now",
        sure_share: 0.8 * ratio(on_scores, on_scores + on_products),
    };
    let claim = format!("attention is not fused, and takes {} a step; fused", time(survey.time));
    let evidence = format!("{} of that goes to the softmax and other passes over the scores", time(on_scores));
    let advice = if survey.amount > 0.0 { LEAVE_THE_FALLBACK } else { USE_SDPA };
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence([evidence]).assuming(assumption)))
}

/// A layer's own weights are multiplied by `mm` or `addmm`, so a classifier's or a router's softmax has no such
/// neighbours.
fn is_batched_product(work: &Work) -> bool {
    let is_batched = matches!(work.innermost_operator, "aten::bmm" | "aten::baddbmm" | "aten::matmul" | "aten::einsum");
    is_batched && work.by_name.is_arithmetic
}

fn is_softmax(work: &Work) -> bool {
    ["softmax", "SoftMax", "Softmax"]
        .iter()
        .any(|part| work.innermost_operator.contains(part) || work.name.contains(part))
}

/// The work of each, forwards or backwards, from its first product to its last.
fn attentions<'s, 'a>(step: &'s Step<'a>) -> Vec<&'s [Work<'a>]> {
    let work = &step.work;
    let mut attentions = Vec::new();
    let mut taken_until = 0;
    for position in (0..work.len()).filter(|&position| !work[position].by_name.is_arithmetic) {
        let is_product = |&other: &usize| work[other].by_name.is_arithmetic;
        let before = (taken_until..position).rev().take(MOST_BETWEEN).find(is_product);
        let Some(mut first) = before.filter(|&first| is_batched_product(&work[first]) && is_softmax(&work[position]))
        else {
            continue;
        };
        let after = (position + 1..work.len()).take(MOST_BETWEEN).find(is_product);
        let Some(mut last) = after.filter(|&last| is_batched_product(&work[last])) else { continue };
        // The backward pass has two products on each side.
        if step.is_in_backward(work[position].asked_at) {
            first -= usize::from(first > taken_until && is_batched_product(&work[first - 1]));
            last += usize::from(work.get(last + 1).is_some_and(is_batched_product));
        }
        attentions.push(&work[first..=last]);
        taken_until = last + 1;
    }
    attentions
}

/// The time that fused attention needs for the products, over the time that they take now. It is 1 where the trace has
/// no shapes or the GPU no rating.
fn product_factor(context: &Context) -> Result<f64, Error> {
    let Some(sample) = context.sample()? else { return Ok(1.0) };
    let (Some(gpu), Some(step)) =
        (&sample.gpu, context.surveyor()?.tried_steps().find(|step| step.time == sample.time))
    else {
        return Ok(1.0);
    };
    let mut now = Nanos(0);
    let mut fused_ns = 0.0;
    for product in attentions(step).into_iter().flatten().filter(|work| is_batched_product(work)) {
        let Some(flops) = flops_of(sample, product) else { return Ok(1.0) };
        let peak = gpu.peak_flops_per_ns(product.by_name.precision.unwrap_or(Precision::Fp16));
        now += product.length();
        fused_ns += flops / (FUSED_EFFICIENCY * peak);
    }
    Ok(if now > Nanos(0) { (fused_ns / now.0 as f64).min(1.0) } else { 1.0 })
}

/// Those of the last product that began before the kernel's launch.
fn flops_of(sample: &Sample, kernel: &Work) -> Option<f64> {
    sample.products_in(&(sample.time.start..kernel.asked_at)).last()?.model_flops
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn softmax_between(product: &str) -> String {
        let job = script::record(6, |job| {
            job.operator(product, "bf16_gemm", 2.0);
            job.operator("aten::mul", "elementwise_kernel", 2.0);
            job.operator("aten::softmax", "cunn_SoftMaxForward", 6.0);
            job.operator(product, "bf16_gemm", 2.0);
            job.operator("aten::addmm", "bf16_gemm", 8.0);
            job.sync();
        });
        bottleneck("unfused_attention", job)
    }

    #[test]
    fn a_softmax_between_batched_products_is_attention_and_a_routers_is_not() {
        let expected = expect![[r#"
            attention is not fused, and takes 12 ms a step; fused, the average step would go from 20 ms to between 12 ms and 14 ms
            at aten::softmax, 6.0 ms
            at aten::bmm, 4.0 ms
            at aten::mul, 2.0 ms
            - 8.0 ms of that goes to the softmax and other passes over the scores
            - this assumes that fused attention never stores the scores, and its products take at most as long as now
            try: Use fused attention, unless you need the weights themselves"#]];
        expected.assert_eq(&softmax_between("aten::bmm"));
        assert_eq!(softmax_between("aten::mm"), "none");
    }
}
