# Paper 2: four goals, three models and two data sets, over the number of nodes and over the budget.
P2 := $(OUT)/paper2
P2_SETS := $(if $(filter VOC%,$(AVAILABLE_DATASETS)),VOC) $(filter NUSWIDE,$(AVAILABLE_DATASETS))
P2_MODELS := $(foreach set,$(P2_SETS),$(addprefix $(set)/,binary-relevance asl ml-gcn))
P2_VOC := $(foreach set,$(filter VOC%,$(AVAILABLE_DATASETS)),--data "$($(set))")
P2_NUSWIDE := --data "$(NUSWIDE)"
# The VOC models are trained on both years, and attacked on the first available one.
P2_TEST_VOC := --data "$($(firstword $(AVAILABLE_DATASETS)))"
P2_TEST_NUSWIDE := $(P2_NUSWIDE)
P2_GOALS := --type hide-nodes --goal mla-alpha,mla-beta,gmla-alpha,gmla-beta
# The paper states neither a step count nor a step size. Giving either disables the annealed steps.
P2_PGD ?= --method pgd --early-stop

ifeq ($(SCALE),paper)
P2_TRAIN := --recipe paper2
P2_IMAGES ?= 1000
BUDGETS ?= 0.0005,0.001,0.002,0.003,0.004,0.006,0.008
NODES ?= 1,2,3,4,5
else
P2_TRAIN := --backbone resnet18.a1_in1k
P2_IMAGES ?= 50
BUDGETS ?= 0.002,0.004,0.008
NODES ?= 1,2,3
endif

ifneq ($(filter paper2,$(MAKECMDGOALS)),)
$(call check_datasets,VOC2007 VOC2012 NUSWIDE,$(P2_MODELS))
endif

.PHONY: paper2
paper2: $(P2_MODELS:%=$(P2)/%.verifications)
	$(call write_reports,$(P2_MODELS:%=$(P2)/%/runs),$(P2)/verification)

$(P2)/%/wordnet.json: | $(INSTALLED)
	mkdir -p $(@D)
	$(MLAT) graph build $(P2_$*) -o $@

.SECONDEXPANSION:
$(P2)/%.safetensors: | $(P2)/$$(*D)/wordnet.json
	$(MLAT) train $(P2_$(*D)) --graph $(@D)/wordnet.json --arch $(*F) $(P2_TRAIN) $(TRAIN) -o $@

target_options = --model $< $(P2_TEST_$(*D)) $(P2_GOALS) --limit $(P2_IMAGES)

# As in the paper, 1 and 2 nodes use every value of BUDGETS; other node counts use eps 0.004.
$(P2)/%.verifications: $(P2)/%.safetensors always
	$(MLAT) targets $(target_options) --nodes 1,2 -o $(P2)/$*/budgets
	$(MLAT) targets $(target_options) --nodes $(NODES) -o $(P2)/$*/nodes
	$(MLAT) attack $(P2)/$*/budgets $(P2_PGD) --eps $(BUDGETS) -o $(P2)/$*/runs
	$(MLAT) attack $(P2)/$*/nodes $(P2_PGD) --eps 0.004 -o $(P2)/$*/runs
	$(MLAT) verify $(P2)/$*/runs -o $(P2)/$*/runs
